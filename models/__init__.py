"""What is trained: settings, data, the plan, the rules of a round and run folders."""
