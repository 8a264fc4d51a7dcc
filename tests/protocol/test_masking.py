"""No secret stays in free text, and ordinary text stays as it is. All secrets here are made up."""

import pytest

from steptop.protocol import entries
from steptop.protocol.masking import MAX_SOURCE, mask, mask_arguments, mask_entry
from steptop.protocol.source_lines import source_text

HF = "hf_" + "madeUp" * 5 + "0001"
HEX = "3f9a1c07be52d8466e01aa7c94d2f5b8c3e7019d"


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ('login("@@")', HF),
        ('HF_TOKEN: str = "@@"', "short"),
        ('os.environ["WANDB_API_KEY"] = "@@"', "abc"),
        ('os.getenv("DB_PASSWORD", "@@")', "hunter2"),
        ('add_argument("--password", type=str, default="@@")', "hunter2"),
        ('connect(user="me", password="@@")', "hunter2 it's me"),
        ('if password == "@@":', "hunter2"),
        ('get(url, auth=("me", "@@"))', "hunter2"),
        ('wandb.login(key="@@")', HEX),
        ('login("@@")', HEX),
        ('Experiment("@@")', "x7Kq2mPz9LwR4tYb8NcV3hJd5"),
        ('client("@@", region)', "q8Zr/T2mXv0LpK7wYb3N/c9HdJ4sFg6Ae1Uo5RiW"),
        ('client("@@")', "AKIA" + "MADEUP0123456789"),
        ("OSError: no answer from postgresql://me:@@@db:5432/runs", "p@ss/w0rd"),
        ("redis://:@@@cache", "pw"),
        ("git clone https://@@@example.com/a.git", "madeuptoken"),
        ('headers = {"X": "Bearer @@"}', "abc.def-123"),
        ("Authorization: Basic @@", "bWU6cHc="),
        ("curl -s -u me:@@ https://example.com", "hunter2"),
        ('post("https://hooks.slack.com/@@")', "services/T01/B02/abc"),
        ("https://discord.com/api/webhooks/@@ failed", "123/abc"),
        ("https://api.telegram.org/bot@@", "123:abc/sendMessage"),
        ("https://x/a?sig=@@&b=1", "abc"),
        ("{'lr': 0.1, 'api_key': '@@'}", "abc"),
        ('{\\"apiKey\\": \\"@@\\", \\"n\\": 1}', "abc"),
        ("lr: 0.1\ndb_pass: @@\nseed: 1", "hunter2"),
        ("host=db password=@@ user=me", "hunter"),
        ("HF_TOKEN=@@ python t.py --lr 1", "abc"),
        ("python t.py --comet_key @@ --lr 1", "abc"),
        ("Command '['t.py', '--db-pass', '@@']' failed", "abc"),
        ('vendor_key = "@@"', "a81f03bc-1d2e-4f5a-9b6c-7d8e9f0a1b2c"),
        ('password = "@@', "cut off in the midd"),
        ("-----BEGIN PRIVATE KEY-----\n@@-----END", "madeup\nlines\n"),
    ],
)
def test_a_secret_is_masked(template, secret):
    masked = mask(template.replace("@@", secret, 1))
    assert masked == template.replace("@@", "***", 1) == mask(masked)


@pytest.mark.parametrize(
    "text",
    [
        'sorted(rows, key="loss")',
        "next_token = logits.argmax(-1)",
        'tokenizer.pad_token = "<|endoftext|>"',
        'login(token=os.environ["HF_TOKEN"])',
        "connect(password=args.password, api_key=api_key, secret=None)",
        "password = getpass()",
        'headers = {"Authorization": f"Bearer {token}"}',
        'columns = ["password", "name"]',
        'model_key = "resnet50"',
        'Missing key: "encoder.layer1.weight"',
        "forward pass: 12.5 ms, tokens: 512, per_token=0.25",
        "model = Wav2Vec2ForSequenceClassification.from_pretrained(name)",
        "laion/CLIP-ViT-B-32-laion2B-s34B-b79K Qwen2-VL-7B-Instruct-GPTQ-Int4",
        f"/home/me/.cache/huggingface/hub/models--gpt2/snapshots/{HEX}/config.json",
        f"runs/{HEX}",
        f'from_pretrained(name, revision="{HEX}")',
        "seed 123456789012345678901234567890123456 loss 1.2345678901234567e-05",
        "tcp://10.0.0.1:29500 http://host:8080/users/me@example.com ssh://git@example.com/a",
        "\x1b[32mloss\x1b[0m 0.5\r\n",
    ],
)
def test_ordinary_text_is_kept(text):
    assert mask(text) == text


def test_colours_hide_no_secret():
    printed = f"\x1b[1mok\x1b[0m\n\x1b[33mpassword\x1b[0m=\x1b[32m'abc'\x1b[0m \x1b[1m{HF}\n"
    assert mask(printed) == "\x1b[1mok\x1b[0m\npassword='***' ***\n"


@pytest.mark.parametrize(
    "option", ["--openai_key", "--comet_key", "--db-pass", "--hf-token", "--token", "--webhook-url"]
)
def test_a_secret_options_value_is_masked(option):
    given = [option, "a b", "--lr", "1", f"{option}=a b"]
    assert mask_arguments(given) == [option, "***", "--lr", "1", f"{option}=***"]


def test_ordinary_arguments_are_kept():
    arguments = ["--max-tokens", "512", "--pad_token", "<p>", "--sort-key", "len", "--use-auth"]
    arguments += ["--tokenizer=gpt2", "s3://bucket/data", "--revision", HEX]
    assert mask_arguments(arguments) == arguments


@pytest.mark.parametrize(
    "entry",
    [
        entries.RunInfo(
            "id", HF, ["t.py", HF, "wandb.api_key=madeUp"], "host", "/", 0, "1", "linux"
        ),
        entries.RankInfo(0, 1, probes_off={"loader": HF}),
        entries.Site(1, "t.py", 1, text=HF),
        entries.Compilation(0, 0, 0, "f", 1, reason=HF),
        entries.Condition(0, "mps-fallback", detail=HF),
        entries.Output(HF),
        entries.Alert(0, "hang", "critical", message=HF),
        entries.Notice(HF),
        entries.RankEnded(0, 0, error=HF),
    ],
    ids=lambda entry: type(entry).__name__,
)
def test_all_free_text_of_an_entry_is_masked(entry):
    assert "madeUp" not in repr(mask_entry(entry))


def test_a_run_can_be_named_after_a_commit():
    assert mask_entry(entries.RunInfo("id", HEX, [], "host", "/", 0, "1", "linux")).name == HEX


def test_a_line_is_masked_before_it_is_cut():
    start = "x" * (MAX_SOURCE - 20)
    site = entries.Site(1, "t.py", 1, text=source_text(f"  {start} {HF} {'y' * 100}\n"))
    assert mask_entry(site).text == f"{start} *** {'y' * 15}"


@pytest.mark.parametrize(
    "unit", ["a", "a1B", "key=", 'key="', "://a:", "eyJ-", "a ", " ", "-", "\x1b[", "aA", "curl "]
)
@pytest.mark.slow
def test_long_input_takes_linear_time(unit):
    """Quadratic time would take hours here."""
    assert mask(unit * (200_000 // len(unit)) + f"\n{HF}").endswith("\n***")
