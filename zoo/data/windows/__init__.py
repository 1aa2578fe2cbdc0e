"""Each kind of corpus, cut into numbered windows of one length."""
