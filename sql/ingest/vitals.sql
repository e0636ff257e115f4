-- Adds the new steps of the settling parts. A sheet of gauges never changes.

INSERT INTO stored_gauges BY NAME FROM staged_gauges ANTI JOIN stored_gauges USING (part_id, sheet_id);
INSERT INTO stored_vitals BY NAME FROM staged_vitals;
