"""The user's contract: hooks, defaults and batching. It also runs on stock TorchServe."""
