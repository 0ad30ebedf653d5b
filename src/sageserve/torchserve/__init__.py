"""What the serving side knows of TorchServe: its files, its command line and its API."""
