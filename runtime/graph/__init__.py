"""Reading, building and editing graphs, and what each op is."""
