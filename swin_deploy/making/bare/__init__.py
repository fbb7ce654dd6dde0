"""From a checkpoint of a classifier or a backbone to a `Model`. Nothing is traced."""
