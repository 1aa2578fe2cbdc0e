"""The decoder block, the roles of its parts, and the parts that ship with it."""
