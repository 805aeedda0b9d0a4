"""Methods that train from rewards."""
