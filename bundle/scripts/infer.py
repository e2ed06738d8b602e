"""The entry point where VISTA3D's research scripts have it: `python -m scripts.infer`, and `InferClass`."""

from .upstream.infer_class import InferClass

__all__ = ["InferClass"]

if __name__ == "__main__":
    from .cli import main

    main()
