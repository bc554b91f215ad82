"""The machinery of `moefuse bench`. The command line is its only public interface."""
