-- Replaces the source files, frames and stacks of the settling parts.

DELETE FROM stored_source_files WHERE part_id IN (SELECT part_id FROM settling);
DELETE FROM stored_frames WHERE part_id IN (SELECT part_id FROM settling);
DELETE FROM stored_stacks WHERE part_id IN (SELECT part_id FROM settling);

INSERT INTO stored_source_files FROM staged_source_files SEMI JOIN settling USING (part_id);
INSERT INTO stored_frames FROM staged_frames SEMI JOIN settling USING (part_id);
INSERT INTO stored_stacks FROM staged_stacks SEMI JOIN settling USING (part_id);

DELETE FROM staged_source_files WHERE part_id IN (SELECT part_id FROM settling);
DELETE FROM staged_frames WHERE part_id IN (SELECT part_id FROM settling);
DELETE FROM staged_stacks WHERE part_id IN (SELECT part_id FROM settling);
