"""A synthetic English-German corpus for `seqtrain demo`."""
