-- Replaces the incidents and observations of the recordings that were read. They can change while the job runs.

DELETE FROM stored_recordings WHERE part_id IN (SELECT part_id FROM staged_recordings);
DELETE FROM stored_incidents WHERE part_id IN (SELECT part_id FROM staged_recordings);
DELETE FROM stored_samples WHERE part_id IN (SELECT part_id FROM staged_recordings);
DELETE FROM stored_observations WHERE part_id IN (SELECT part_id FROM staged_recordings);
INSERT INTO stored_recordings BY NAME FROM staged_recordings;
INSERT INTO stored_incidents BY NAME FROM staged_incidents;
INSERT INTO stored_samples BY NAME FROM staged_samples;
INSERT INTO stored_observations BY NAME FROM staged_observations;
