"""Plain data: the recipe, the manifest with its migration, tasks, media and limits."""
