"""Put on the path of every Python under ``steptop run``, where its modules are top-level."""
