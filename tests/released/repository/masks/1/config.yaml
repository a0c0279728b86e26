recipe: {antialias: false}
