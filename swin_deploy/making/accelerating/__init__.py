"""`accelerate`: a module that stands in for one of the user's, and runs its bundle."""
