"""The loss contract, its derivatives, and searches on the loss itself."""
