"""From a transformers model to the graphs of its methods: attention, states, positions, and its family."""
