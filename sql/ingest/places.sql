-- Works out the layers and phases of the graphs that are new.

INSERT INTO node_places FROM places_of('unplaced_graphs');
