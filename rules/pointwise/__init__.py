"""What Fallback is made of. The other rules use it for borders, repacks and second passes."""
