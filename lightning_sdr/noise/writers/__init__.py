"""What keeps the contract with other code that reads or writes the weights during a step."""
