"""From what a user gives to tensors: prompts, pictures, sounds, and the stitching of their embeddings."""
