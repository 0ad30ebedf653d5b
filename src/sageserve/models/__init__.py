"""A model on disk: its layout, its requirements, its download from the Hub, and its packaging."""
