"""Caption files and directories: reuse finished work, keep what people wrote, and survive a kill."""
