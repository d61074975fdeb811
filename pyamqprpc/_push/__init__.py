"""Publishers, and the watches whose caches they keep fresh."""
