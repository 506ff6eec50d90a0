"""The forward, backward and append passes, as eager calls, autograd and tracers see them."""
