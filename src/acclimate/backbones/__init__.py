"""Networks: where they come from, what their parts are, and views of them."""
