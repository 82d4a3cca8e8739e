"""The store for one machine: a file that several processes may share."""
