__version__ = "0.5.0"

TRANSFORMERS_REQUIREMENT = "transformers>=5.25"
"""In older ones a model's configuration can fetch code, and the trainer may apply each gradient twice."""
