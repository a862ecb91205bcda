export const Platform = { OS: "android" };
export const NativeModules = {};
export const TurboModuleRegistry = { get: () => null, getEnforcing: () => null };
