"""`swin-deploy predict`: from paths to rows and saved files."""
