"""Planning, tuning and explaining private training. Each module is loaded only when it is used."""
