"""Publishers and watches."""
