import { existsSync } from "node:fs";
import { readFile, rename, writeFile } from "node:fs/promises";

const dirs = { CacheDir: process.env.APP_FOLDER, DocumentDir: process.env.APP_FOLDER };

export default { fs: { dirs, readFile, writeFile, mv: rename, exists: async (path: string) => existsSync(path) } };
