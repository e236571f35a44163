"""Compares runs on the items that they share: the statistics, and the page that shows them."""
