"""The data sets that have a name: public digits, and our own rendered ones."""
