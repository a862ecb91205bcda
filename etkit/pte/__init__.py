"""The .pte file format. All that etkit knows of ExecuTorch's insides is here: its schemas and its kernel list."""
