"""`swin-deploy serve`: bundles behind HTTP."""
