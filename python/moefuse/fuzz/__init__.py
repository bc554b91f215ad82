"""The machinery of `moefuse fuzz`. The command line is its only public interface."""
