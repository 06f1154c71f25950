"""Maximum-likelihood training: `fit`, its methods, and losses for a loop of one's own."""
