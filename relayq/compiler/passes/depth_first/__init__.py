"""Takes a few neighbouring layers through a large tensor in bands of rows, each of which stays in a core's cache."""
