"""The process beside the job that assembles, records and serves a run."""
