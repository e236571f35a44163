"""A small, approximate decoder with the layers of madebyollin's taehv, for ranking candidates."""
