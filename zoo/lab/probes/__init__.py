"""`zoo probe`: small models trained on generated tasks, to show what an architecture can do."""
