"""The backend for TorchScript, torch.export and AOTInductor files, and for any `nn.Module`."""
