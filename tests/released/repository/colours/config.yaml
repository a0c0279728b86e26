traffic: {1: 60, 2: 40}
