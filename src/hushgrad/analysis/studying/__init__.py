"""Where the accuracy of private training went: to clipping or to noise, and at whose expense."""
