"""Tools that say whether, where and why results differ."""
