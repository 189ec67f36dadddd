"""Each front end turns a kind of source into a graph."""
