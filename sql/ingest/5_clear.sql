-- Empties the staging tables of what has been stored.

DELETE FROM staged_tensors WHERE part_id IN (SELECT part_id FROM settling);
DELETE FROM staged_runs WHERE part_id IN (SELECT part_id FROM settling);
DELETE FROM staged_problems WHERE part_id IN (SELECT part_id FROM settling);
DELETE FROM staged_withdrawn WHERE part_id IN (SELECT part_id FROM settling);
DELETE FROM staged_layouts;
DELETE FROM staged_nodes;
DELETE FROM staged_edges;
DELETE FROM staged_watches;
DELETE FROM settling;
