/** Does the jobs in the file that it is given, and hands the bridge each one's result or error. */

import "./native";
import { readFileSync } from "node:fs";
import * as jobs from "./jobs";
import { call } from "./pipe";

for (const { job, ...fields } of JSON.parse(readFileSync(String(process.argv[2]), "utf8"))) {
  let outcome: unknown;
  try {
    outcome = await { ...jobs }[job as keyof typeof jobs](fields);
  } catch (error) {
    outcome = { error: (error as Error).message };
  }
  call(null, "report", [outcome]);
}
