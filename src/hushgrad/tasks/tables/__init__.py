"""Tables: reading them, and learning from them. Only `formats` can be imported without polars."""
