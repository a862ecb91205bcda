"""From transformers' modules to graphs of operators, the same for every backend."""
