"""The parts of the experiment `serving`: the servers, and the loads that are put on them."""
